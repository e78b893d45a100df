"""Lets an extracted task import the files that lay beside it."""


def _unpack(texts: dict[str, str]) -> object:
    """Writes the files into a folder on the path, which lasts as long as the result is kept."""
    import pathlib
    import sys
    import tempfile

    folder = tempfile.TemporaryDirectory()
    for name, text in texts.items():
        path = pathlib.Path(folder.name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    sys.path.insert(0, folder.name)
    return folder
