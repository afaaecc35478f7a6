"""What `recipe.rename` makes of a name."""


def renamed(name: str, rename: dict[str, str]) -> str:
    """Each key is replaced wherever it stands, in turn. One that begins with `/` must begin the name, and ends that."""
    dotted = f".{name}."
    for old, new in rename.items():
        replacement = f".{new}." if new else "."
        if not old.startswith("/"):
            dotted = dotted.replace(f".{old}.", replacement)
        elif dotted.startswith(f".{old[1:]}."):
            return dotted.replace(f".{old[1:]}.", replacement, 1).strip(".")
    return dotted.strip(".")
