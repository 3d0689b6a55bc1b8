"""Where `hvdrl run` puts its ranks, as arguments for Horovod's launcher."""

import os
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hvdrl.host.trial import has_gpus

_NAME = r"\w[\w.-]*"
_HOST = re.compile(rf"({_NAME})(?::([1-9]\d*))?((?:\s+(?:max[_-])?slots\s*=\s*[1-9]\d*)*)", re.IGNORECASE)


def gpu_count() -> int:
    """Of this host. torch is loaded only where there is a driver."""
    if not has_gpus():
        return 0
    import torch

    return torch.cuda.device_count()


@dataclass(frozen=True)
class Hosts:
    """Horovod puts these values into shell commands, so each is checked or quoted."""

    hosts: str | None = None
    hostfile: Path | None = None
    network_interface: str | None = None
    gloo: bool = False
    min_np: int | None = None
    max_np: int | None = None
    host_discovery_script: Path | None = None

    @property
    def elastic(self) -> bool:
        return bool(self.min_np or self.max_np or self.host_discovery_script)

    @cached_property
    def slots(self) -> dict[str, int]:
        """By host. A host file has a `name slots=N` on each line, and may be a pipe, which can be read once."""
        if sum(map(bool, (self.hosts, self.hostfile, self.host_discovery_script))) > 1:
            raise ValueError("Give only one of -H, --hostfile and --host-discovery-script.")
        slots: dict[str, int] = {}
        for entry in filter(None, (entry.partition("#")[0].strip() for entry in self._entries())):
            if not (match := _HOST.fullmatch(entry)):
                raise ValueError(
                    f"{entry!r} is not a host. Write it as name:4, or in a file as name slots=4."
                )
            given = dict(re.findall(r"([a-z]+)\w*\s*=\s*(\d+)", match[3].lower().replace("-", "_")))
            count = match[2] or given.get("slots") or given.get("max") or 1
            slots[match[1]] = slots.get(match[1], 0) + int(count)
        if not slots and (self.hosts is not None or self.hostfile):
            raise ValueError(
                f"{self.hostfile or '-H'} names no host. Write name:4, or in a file name slots=4."
            )
        return slots

    def arguments(self, ranks: int) -> list[str]:
        slots, words = self.slots, ["-np", str(ranks), *["--gloo"] * self.gloo]
        if slots:
            if ranks > sum(slots.values()):
                raise ValueError(f"-np {ranks} is more than the hosts' {sum(slots.values())} slots.")
            words += ["-H", ",".join(f"{name}:{count}" for name, count in slots.items())]
        if self.network_interface:
            if not re.fullmatch(rf"{_NAME}(,{_NAME})*", self.network_interface):
                raise ValueError(f"{self.network_interface!r} is not a network interface, such as eth0.")
            words += ["--network-interfaces", self.network_interface]
        return words + self._elastic_arguments(ranks, slots) if self.elastic else words

    def _entries(self) -> list[str]:
        if self.hostfile is None:
            return (self.hosts or "").split(",")
        try:
            return self.hostfile.read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise ValueError(f"{self.hostfile} is not UTF-8 text. Save it in that encoding.") from None

    def _elastic_arguments(self, ranks: int, slots: dict[str, int]) -> list[str]:
        least = self.min_np or ranks
        if not least <= ranks <= (self.max_np or ranks):
            raise ValueError(f"-np {ranks} must lie between --min-np and --max-np.")
        words = ["--min-np", str(least), *(["--max-np", str(self.max_np)] if self.max_np else [])]
        if script := self.host_discovery_script:
            if not os.access(script, os.X_OK):
                raise ValueError(f"{script} is not executable. Run: chmod +x {shlex.quote(str(script))}")
            return [
                *words,
                "--host-discovery-script",
                shlex.quote(str(script.absolute())),
                "--slots-per-host",
                "1",
            ]
        if len(slots) < 2:
            raise ValueError(
                "An elastic job needs --host-discovery-script, or two or more hosts. On one host, use --max-restarts."
            )
        return words
