"""The releases of a tool that a plugin was tested on."""

from dataclasses import dataclass

from rivers_integration_kit.discovery.findings import Finding
from rivers_integration_kit.errors import ToolError


@dataclass(frozen=True)
class TestedVersions:
    """One row of a plugin's table of tested versions. Give each method the version if the tool is no Python package.

    Attributes:
        name: The tool's distribution.
        releases: Such as `("1.30", "1.31.2")`. Each covers the versions that begin with it.
    """

    __test__ = False  # pytest would collect it by its name

    name: str
    releases: tuple[str, ...]

    @property
    def installed(self) -> str | None:
        """The installed version. The tool is not imported."""
        import importlib_metadata

        try:
            return importlib_metadata.version(self.name)
        except importlib_metadata.PackageNotFoundError:
            return None

    def covers(self, version: str | None = None) -> bool:
        """Whether it was tested. A speed-up stays off when it was not."""
        version = version or self.installed
        return any(f"{version}.".startswith(f"{release}.") for release in self.releases)

    def finding(self, version: str | None = None) -> Finding:
        """What `doctor` says. An untested version is a note, not a failure."""
        subject, version = f"{self.name} version", version or self.installed
        if self.covers(version):
            return Finding(subject, True, f"{version} is tested")
        return Finding(subject, False, f"{version or 'none'} is untested", self._advice(), optional=True)

    def lapsed(self, promise: str, version: str | None = None) -> ToolError:
        """The error to raise when a hook that a promise rests on does not work, as in `lapsed("mask secrets")`."""
        return ToolError(f"Cannot {promise} with {self.name} {version or self.installed}. {self._advice()}")

    def _advice(self) -> str:
        return f"Install a tested version of {self.name} ({', '.join(self.releases)}), or upgrade the plugin."
