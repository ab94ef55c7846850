"""A loaded voice: its settings, its phonemiser and its network."""

from dataclasses import replace
from pathlib import Path

from piper import PiperConfig
from piper.phoneme_ids import phonemes_to_ids

from stretto.config import Quantization
from stretto.errors import ModelError, RequestError
from stretto.loading.voice import read_settings
from stretto.stages.speak.network import Delivery, Network
from stretto.stages.speak.params import SpeechParams, VoiceTraits
from stretto.stages.speak.phonemes import Phonemiser


class Voice:
    def __init__(self, path: Path, quantize: Quantization | None = None) -> None:
        settings = read_settings(path)
        try:
            self._config = config = PiperConfig.from_dict(settings)
            self._speakers = dict(config.speaker_id_map) if config.num_speakers > 1 else {}
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(
                f"Piper cannot read {path}.json ({error}): upgrade piper-tts, or use the file that "
                "came with the voice."
            ) from error
        self._default_speaker_id: int = settings.get("default_speaker_id", 0)
        self.traits = VoiceTraits(path.stem, config.sample_rate, list(self._speakers))
        self.phonemiser = Phonemiser(path, config)
        self.network = Network(path, quantize)
        try:
            self._warm_up()
        except Exception as error:
            raise ModelError(
                f"{path} does not run with the settings beside it ({error!s:.200}): download or "
                "copy both files again."
            ) from error

    def delivery(self, params: SpeechParams) -> Delivery:
        config, speaker = self._config, params.speaker
        if speaker is not None and speaker not in self._speakers:
            some = ", ".join(self.traits.speakers[:8])
            advice = f"name one such as {some}" if some else "it has only one, so name none"
            raise RequestError(
                f"{self.traits.name} has no speaker {speaker!r:.80}: {advice}.", "speaker"
            )
        return Delivery(
            params.speed,
            self._default_speaker_id if speaker is None else self._speakers[speaker],
            config.length_scale,
            config.noise_scale if params.noise_scale is None else params.noise_scale,
            config.noise_w_scale if params.noise_w_scale is None else params.noise_w_scale,
        )

    def _warm_up(self) -> None:
        """Tries the highest ids of a phoneme and a speaker, which another voice's may not have."""
        id_map = self._config.phoneme_id_map
        ids = phonemes_to_ids([" "] * 8 + [max(id_map, key=lambda each: max(id_map[each]))], id_map)
        speaker_id = max([self._default_speaker_id, *self._speakers.values()])
        delivery = replace(self.delivery(SpeechParams()), speaker_id=speaker_id)
        signal = self.network.encode(ids, delivery)
        for section in self.network.sections:
            signal = section.run(signal, 0, min(len(signal), section.tile))
        if signal.shape[1] != 1:
            raise ValueError(f"its output has {signal.shape[1]} channels")
