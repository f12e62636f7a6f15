"""What to mask of a connection."""

import rivers_integration_kit as kit
from rivers_sling.definition.connections import Endpoint, with_secrets_marked


def mask_connection(endpoint: Endpoint, masker: kit.Masker) -> None:
    """Also for one that Sling finds by itself, whose secrets nobody has marked."""
    masker.add_from(with_secrets_marked(endpoint.options, is_connection=True))
    if "@" in (url := str(endpoint.properties.get("url"))):
        masker.add(url)
    if tunnel := str(endpoint.options.get("ssh_tunnel") or ""):  # Sling takes it without a scheme too
        masker.add(*kit.secrets_in(tunnel if "://" in tunnel else f"ssh://{tunnel}"))
