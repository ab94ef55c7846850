// The instructions that work on each row alone.
#include <cmath>

#include "check.h"
#include "instructions/instructions.h"

namespace stretto::instructions {

void embed(Program& program, View out, const Matrix& table) {
  check(program.writable(out).width == table.inputs() && !table.gated(),
        "embed: the output must be as wide as the table");
  check(table.sections().size() == 1, "embed: the table must be in one format");
  program.require_batch();
  program.append([=](const Frame& frame) {
    const auto& ids = frame.batch->token_ids;
    for (int id : ids) check(id >= 0 && id < table.outputs(), "a token id is not in the table");
    const Section& rows = table.sections()[0];
    const auto unpack = frame.device.kernels.format(rows.format).unpack_row;
    frame.for_each_row(out.width * kLanes, [&](int row) {
      const int panel = ids[row] / kLanes;
      unpack(rows.data + panel / 2 * rows.pair_bytes, panel % 2, ids[row] % kLanes, frame[out][row],
             out.width);
    });
  });
}

void norm(Program& program, View out, View x, Floats weight, float eps, int run) {
  check(program.writable(out).width == program.readable(x).width, "norm: the widths differ");
  check(run > 0 && x.width % run == 0, "norm: the run must divide the width");
  check(weight.size() == size_t(run) || weight.size() == size_t(x.width),
        "norm: the weight must be as wide as a run, or as the input");
  program.append([=, weight = std::move(weight)](const Frame& frame) {
    const int width = int(weight.size()) == run ? x.width : run;  // what shares its weights
    frame.for_each_row(x.width, [&](int row) {
      for (int at = 0; at < x.width; at += width)
        frame.device.kernels.norm(frame[x][row] + at, width, {weight.data() + at, run, eps},
                                  frame[out][row] + at);
    });
  });
}

void scale(Program& program, View out, View x, float factor, std::optional<View> residual) {
  check(program.writable(out).width == program.readable(x).width &&
            (!residual || program.readable(*residual).width == x.width),
        "scale: the widths differ");
  program.append([=](const Frame& frame) {
    frame.for_each_row(x.width, [&](int row) {
      frame.device.kernels.scale(residual ? frame[*residual][row] : nullptr, frame[x][row], factor,
                                 x.width, frame[out][row]);
    });
  });
}

void gate(Program& program, View out, View x, View gate) {
  const int width = program.writable(out).width;
  check(program.readable(x).width == width && program.readable(gate).width == width,
        "gate: the widths differ");
  program.append([=](const Frame& frame) {
    frame.for_each_row(width, [&](int row) {
      frame.device.kernels.gate(frame[x][row], frame[gate][row], width, frame[out][row]);
    });
  });
}

void add(Program& program, View out, View a, View b) {
  const int width = program.writable(out).width;
  check(program.readable(a).width == width && program.readable(b).width == width,
        "add: the widths differ");
  program.append([=](const Frame& frame) {
    frame.for_each_row(width, [&](int row) {
      frame.device.kernels.add(frame[a][row], frame[b][row], width, frame[out][row]);
    });
  });
}

void angles(Program& program, View out, Floats frequencies, float magnitude) {
  check(size_t(program.writable(out).width) == 2 * frequencies.size(),
        "angles: the output needs two columns for each frequency");
  program.require_batch();
  program.append([=, frequencies = std::move(frequencies)](const Frame& frame) {
    frame.for_each_row(out.width * kLanes, [&](int row) {
      float *cos = frame[out][row], *sin = cos + frequencies.size();
      for (float frequency : frequencies) {
        // The angle is rounded to float32, as it was when the model was trained.
        const double angle = float(frame.positions[row]) * frequency;
        *cos++ = float(std::cos(angle)) * magnitude;
        *sin++ = float(std::sin(angle)) * magnitude;
      }
    });
  });
}

void rope(Program& program, View out, View x, View angles) {
  const int dim = program.readable(angles).width;
  check(program.writable(out).width == program.readable(x).width, "rope: the widths differ");
  check(dim % 2 == 0 && x.width % dim == 0, "rope: the width must be a whole number of heads");
  program.append([=](const Frame& frame) {
    frame.for_each_row(x.width, [&](int row) {
      frame.device.kernels.rope(frame[x][row], x.width, frame[angles][row], dim, frame[out][row]);
    });
  });
}

}  // namespace stretto::instructions
