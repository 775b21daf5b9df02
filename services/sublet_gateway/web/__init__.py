"""The web page's server side. Its files are in `static`."""
