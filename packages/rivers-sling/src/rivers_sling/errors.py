"""The plugin's exception."""

import rivers_integration_kit as kit


class SlingError(kit.ToolError):
    """Sling failed or could not start. The message names each output that was not written, with the reason."""
