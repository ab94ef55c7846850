// Each function checks its operands and appends one instruction to a program.
#pragma once

#include <optional>

#include "matrix.h"
#include "program.h"

namespace stretto::instructions {

using Floats = std::vector<float>;

void embed(Program&, View out, const Matrix& table);

// out = residual + matrix(norm(x)) + bias. An empty `bias` or `norm_weight` means none.
void linear(Program&, View out, View x, const Matrix& matrix, Floats bias, Floats norm_weight,
            float eps, std::optional<View> residual);

// Normalises each run of `weight.size()` columns.
void norm(Program&, View out, View x, Floats weight, float eps);

void add(Program&, View out, View a, View b);

// The cosines and then the sines of each row's position times the frequencies.
void angles(Program&, View out, Floats frequencies, float magnitude);

void rope(Program&, View out, View x, View angles);

void attention(Program&, View out, View q, View k, View v, int store, int layer, float scale);

}  // namespace stretto::instructions
