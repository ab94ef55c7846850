"""A voice's network, as an encoder of whole clauses and then sections that run in tiles."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stretto.config import Quantization
from stretto.errors import ModelError
from stretto.stages.speak.graph import add_stretch, cut_decoder
from stretto.stages.speak.layers import Signal, UnknownGraphError
from stretto.stages.speak.runtime import open_session

logger = logging.getLogger("stretto")

_INPUTS = {"input", "input_lengths", "scales"}

# Phonemes that are any shorter get slurred, so more speed comes from leaving out encoded frames.
_FASTEST_SPOKEN = 1.2


@dataclass(frozen=True)
class Delivery:
    """How a job is spoken, with nothing left to the voice's defaults."""

    speed: float
    speaker_id: int
    length_scale: float
    noise_scale: float
    noise_w_scale: float


class Network:
    """If its decoder is of an unknown kind, it has no sections, and the encoder gives the sound."""

    def __init__(self, path: Path, quantize: Quantization | None = None) -> None:
        try:
            self._open(path, onnx.load_model_from_string(path.read_bytes()), quantize is not None)
        except ModelError:
            raise
        except Exception as error:  # protobuf and ONNX Runtime raise types of their own
            raise ModelError(
                f"{path} is cut off, or is not an ONNX model that runs here ({error!s:.200}): "
                "download or copy the voice again."
            ) from error
        if quantize and not any(section.is_quantised for section in self.sections):
            logger.warning(
                "%s stays in float32, since quantize speeds up only a voice with a wide decoder "
                "of a known kind, on a processor with VNNI.",
                path.stem,
            )
        elif quantize == "q4":
            logger.warning("%s is quantised to q8, since a voice has no q4.", path.stem)

    def _open(self, path: Path, model: onnx.ModelProto, quantise: bool) -> None:
        if not model.graph.node:
            raise ValueError("it has no graph")
        inputs = {value.name for value in model.graph.input}
        inputs -= {tensor.name for tensor in model.graph.initializer}
        if inputs - {"sid"} != _INPUTS:
            raise ModelError(
                f"{path} is not a Piper voice, as its inputs are {sorted(inputs)} and not "
                f"{sorted(_INPUTS)}: name a voice's .onnx file."
            )
        try:
            self.sections = cut_decoder(model, quantise)
        except UnknownGraphError as error:
            logger.warning("%s has an unknown decoder (%s), so it runs more slowly.", path, error)
            self.sections = []
        add_stretch(model)
        self._encoder = open_session(model.SerializeToString())
        self._inputs = [value.name for value in self._encoder.get_inputs()]

    def encode(self, ids: list[int], delivery: Delivery) -> Signal:
        spoken_speed = min(delivery.speed, _FASTEST_SPOKEN) if self.sections else delivery.speed
        stretch = 1 / spoken_speed
        length_scale = delivery.length_scale * (1 if "stretch" in self._inputs else stretch)
        scales = [delivery.noise_scale, length_scale, delivery.noise_w_scale]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
            "sid": np.array([delivery.speaker_id], np.int64),
            "stretch": np.array(stretch, np.float32),
        }
        output: Signal = self._encoder.run(None, {name: inputs[name] for name in self._inputs})[0]
        signal = output.reshape(-1, output.shape[-1]).T
        if spoken_speed == delivery.speed:
            return signal
        kept = np.arange(0, len(signal) - 0.5, delivery.speed / spoken_speed).astype(int)
        return signal.take(kept, axis=0)
