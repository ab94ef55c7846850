"""Turns the adapter that a request names into one that the cache can hold."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from stretto.backends.backend import Adapter, Backend
from stretto.backends.weights import FloatFormat, LowRank
from stretto.cache.adapters import CachedAdapter
from stretto.engine.request import AdapterSource
from stretto.errors import ModelError
from stretto.loading.adapter import read_adapter
from stretto.loading.weights import ModulePlace


class Adapters:
    """They are known by content, so two names for one adapter share it."""

    def __init__(
        self, backend: Backend, places: Mapping[str, ModulePlace], *, quantised: bool
    ) -> None:
        self.shapes = {name: (p.outputs, p.matrix.inputs) for name, p in places.items()}
        self._backend = backend
        self._places = places
        # Beside quantised weights, float32 would be precision that only costs time.
        self._format: FloatFormat = "f16" if quantised else "f32"
        self._known: WeakValueDictionary[str, CachedAdapter] = WeakValueDictionary()

    def find(self, source: AdapterSource) -> CachedAdapter:
        """Raises `ModelError` if the files are not what the front checked."""
        load = partial(self._load, source)
        adapter = self._known.get(source.digest)
        if adapter is None:
            nbytes = self._backend.adapter_bytes(self._read(source), self._format)
            adapter = self._known[source.digest] = CachedAdapter(source.digest, nbytes, load)
        adapter.load = load  # the newest folder is the likeliest to be there still
        return adapter

    def _load(self, source: AdapterSource) -> Adapter:
        return self._backend.adapter(self._read(source), self._format)

    def _read(self, source: AdapterSource) -> list[LowRank]:
        lora = read_adapter(Path(source.folder), self.shapes)
        if lora.digest != source.digest:
            raise ModelError(
                f"The adapter in {source.folder} changed while the request was open. Send it again."
            )
        places = [self._places[module.name] for module in lora.modules]
        return [
            LowRank(place.matrix, place.first_output, module.a, module.b, module.scale)
            for place, module in zip(places, lora.modules, strict=True)
        ]
