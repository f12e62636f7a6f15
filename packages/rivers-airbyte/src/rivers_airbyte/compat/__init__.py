"""Every use of dlt's private parts, and the versions that it was tested on."""
