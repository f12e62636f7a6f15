"""What we take from Sling beyond its documentation, and the versions that it was tested on."""
