"""The words of each kind of file. A library is imported when its kind is met."""
