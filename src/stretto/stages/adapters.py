"""Turns the adapter that a request names into one that the cache can hold."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

from stretto.backends.backend import Adapter, Backend
from stretto.backends.weights import AdapterFormat, LowRank
from stretto.cache.adapters import CachedAdapter
from stretto.config import Quantization
from stretto.engine.request import AdapterSource
from stretto.errors import ModelError
from stretto.loading.adapter import read_adapter
from stretto.loading.weights import ModulePlace

# Twice the bits of quantised weights: more would only cost the time to read them.
_FORMATS: dict[Quantization | None, AdapterFormat] = {None: "f32", "q8": "f16", "q4": "q8"}


class Adapters:
    """They are known by content, so two names for one adapter share it."""

    def __init__(
        self, backend: Backend, places: Mapping[str, ModulePlace], quantize: Quantization | None
    ) -> None:
        self.shapes = {name: (p.outputs, p.matrix.inputs) for name, p in places.items()}
        self._backend = backend
        self._places = places
        self._format = _FORMATS[quantize]
        self._known: WeakValueDictionary[str, CachedAdapter] = WeakValueDictionary()
        self._sources: WeakKeyDictionary[CachedAdapter, list[AdapterSource]] = WeakKeyDictionary()

    @property
    def known(self) -> list[CachedAdapter]:
        return list(self._known.values())

    def find(self, source: AdapterSource) -> CachedAdapter:
        """Raises `ModelError` if the files are not what the front checked."""
        adapter = self._known.get(source.digest)
        if adapter is None:
            nbytes = self._backend.adapter_bytes(self._read(source), self._format)
            sources = [source]
            adapter = CachedAdapter(source.digest, nbytes, partial(self._load, sources))
            self._known[source.digest], self._sources[adapter] = adapter, sources
        elif source not in self._sources[adapter]:
            self._sources[adapter].append(source)
        return adapter

    def _load(self, sources: list[AdapterSource]) -> Adapter:
        """Any folder that still has the content will do."""
        for source in sources[:-1]:
            with suppress(ModelError):
                return self._backend.adapter(self._read(source), self._format)
        return self._backend.adapter(self._read(sources[-1]), self._format)

    def _read(self, source: AdapterSource) -> list[LowRank]:
        # The reader's own message could quote a file that the front would not have let it read.
        lora = None
        with suppress(ModelError):
            lora = read_adapter(Path(source.folder), self.shapes)
        if lora is None or lora.digest != source.digest:
            raise ModelError(
                f"The adapter in {source.folder} changed while the request was open. Send it again."
            )
        # In the model's order, so that a step reads the adapter as one stream.
        modules = {name: list(each) for name, each in groupby(lora.modules, attrgetter("name"))}
        return [
            LowRank(place.matrix, place.first_output + m.first_output, m.a, m.b, m.scale)
            for name, place in self._places.items()
            for m in modules.get(name, ())
        ]
