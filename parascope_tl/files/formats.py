"""Versioned files: a JSON manifest, alone or in the header of a safetensors file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ParascopeError
from .atomic import atomic_path, write_json
from .outputs import Manifest, check_file

# The stamp opens the manifest, and the manifest opens a safetensors header.
_STAMP_BYTES = 256


@dataclass(frozen=True)
class Format:
    """One kind of stored file. Saving replaces a file of the same kind, and no other."""

    name: str
    version: int

    def wrote(self, path: Path) -> bool:
        """Whether the file is of this format, in any version. One that was cut short after its stamp still is."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(_STAMP_BYTES)
        return f'"format": "parascope-tl/{self.name}"'.encode() in start.replace(b"\\", b"")

    def save_manifest(self, path: Path, manifest: Manifest) -> None:
        check_file(path, self.wrote)
        write_json(path, self._stamped(manifest))

    def header(self, manifest: Manifest) -> dict[str, str]:
        """The metadata of a safetensors file of this format."""
        return {"manifest": json.dumps(self._stamped(manifest))}

    def load_manifest(self, path: Path) -> Manifest:
        with self._reading(path):
            return self._checked(path, path.read_text(encoding="utf-8"))

    def save(self, path: str | Path, tensors: Mapping[str, Tensor], manifest: Manifest) -> None:
        # Copies, because safetensors refuses views of one storage.
        copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        with atomic_path(path, self.wrote) as scratch:
            scratch.touch()
            mode = scratch.stat().st_mode
            try:
                save_file(copies, scratch, self.header(manifest))
            except SafetensorError as error:
                raise OSError(f"Cannot write {path}: {error}") from error
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask

    @contextmanager
    def open(self, path: str | Path) -> Iterator[tuple[Any, Manifest]]:
        """The memory-mapped file and its manifest."""
        with self._reading(path), safe_open(path, "pt") as file:
            yield file, self._checked(path, (file.metadata() or {}).get("manifest", "{}"))

    def load(self, path: str | Path) -> tuple[dict[str, Tensor], Manifest]:
        with self.open(path) as (file, manifest):
            return {name: file.get_tensor(name) for name in file.keys()}, manifest  # noqa: SIM118

    def _stamped(self, manifest: Manifest) -> Manifest:
        return {"format": f"parascope-tl/{self.name}", "version": self.version, **manifest}

    def _checked(self, path: str | Path, text: str) -> Manifest:
        manifest = json.loads(text)
        manifest = manifest if isinstance(manifest, dict) else {}
        found, version = manifest.pop("format", None), manifest.pop("version", None)
        if found != f"parascope-tl/{self.name}" or not isinstance(version, int):
            raise ParascopeError(f"{path} is not a parascope-tl {self.name} file; its format is {found!r:.60}.")
        if version > self.version:
            raise ParascopeError(
                f"{path} has {self.name} format version {version}, and this release reads up to "
                f"{self.version}. Upgrade parascope-tl."
            )
        return manifest

    @contextmanager
    def _reading(self, path: str | Path) -> Iterator[None]:
        if not Path(path).is_file():
            raise ParascopeError(f"There is no {self.name} file at {path}. Check the path.")
        try:
            yield
        except ParascopeError:
            raise
        except (SafetensorError, ValueError, RecursionError) as error:
            raise ParascopeError(
                f"{path} is truncated or damaged ({error}). Restore it, or delete it and make it again."
            ) from error
