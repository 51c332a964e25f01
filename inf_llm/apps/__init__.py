"""The applications that the commands run. The library, which is all else, never imports them."""
