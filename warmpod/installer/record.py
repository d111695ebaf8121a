"""What `install` changed, kept so that `uninstall` works even on a node that is broken."""

import msgspec

from warmpod.api import config
from warmpod.api.errors import WarmpodError
from warmpod.installer import containerd_config, containerd_imports, edits, kubelet_config
from warmpod.installer.edits import Role
from warmpod.linux import atomicfile
from warmpod.snapshot import checksums

FORMAT = 1
# Not under state_dir, which the config can move and an operator may empty.
PATH = "/etc/warmpod/installed.json"


class Changed(msgspec.Struct, frozen=True):
    role: Role
    original: bytes | None
    # The checksum of what was written in its place.
    written: str


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kubelet_unit: str
    containerd_unit: str
    kubelet_health: tuple[str, int]
    listen: str
    containerd: str
    state_dir: str
    # Also those that were not changed: an upgrade may move the endpoint to one of them.
    kubelet_files: tuple[str, ...] = ()
    files: dict[str, Changed] = {}
    config_path: str = config.DEFAULT_PATH

    def without_warmpod(self, path: str, role: Role) -> bytes | None:
        """The file's original content. If it has been edited since, those edits are kept."""
        now, known = edits.read(path), self.files.get(path)
        if now is None or role is Role.OURS or containerd_imports.is_own(path):
            return None
        is_needed = known and containerd_imports.has_brought_in_others(path, now, known.original)
        if known and known.written == checksums.of_bytes(now) and not is_needed:
            return known.original
        if role is Role.CONTAINERD:
            return containerd_config.unwrap(now)
        if role is Role.KUBELET:
            return kubelet_config.point_back(now, self.listen, self.containerd)
        return now

    def roles(self) -> dict[str, Role]:
        changed = {path: file.role for path, file in self.files.items()}
        return dict.fromkeys(self.kubelet_files, Role.KUBELET) | changed


def load() -> Record | None:
    if (data := edits.read(PATH)) is None:
        return None
    try:
        return atomicfile.decode(data, Record, FORMAT)
    except atomicfile.Newer:
        raise WarmpodError(f"{PATH} is from a newer release of warmpod", "Use that one.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise WarmpodError(
            f"{PATH} is damaged: {error}",
            "Remove it, and run `warmpod install`, which takes over from what it finds.",
        ) from None


def save(record: Record | None) -> None:
    data = msgspec.json.format(msgspec.json.encode(record)) if record else None
    edits.Edit(PATH, Role.OURS, None, data, 0o600).make()
