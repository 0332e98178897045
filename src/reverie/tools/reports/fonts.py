"""Finds installed fonts for the letters that Matplotlib's own font lacks, such as Chinese ones."""

import contextlib

_USUAL = "DejaVu Sans"


def fonts_for(text: str) -> tuple[list[str], str]:
    """The font families that draw this text together, and the letters that no installed font has."""
    from matplotlib import font_manager

    def lacking(letters: set[str], path: str) -> set[str]:
        known = font_manager.get_font(path).get_charmap()
        return {letter for letter in letters if ord(letter) not in known}

    families = [_USUAL]
    missing = lacking({letter for letter in text if letter.isprintable()}, font_manager.findfont(_USUAL))
    # Matplotlib's own list of fonts is a cache, which misses those that were installed later.
    installed = font_manager.findSystemFonts() if missing else []
    for path in sorted(installed, key=lambda path: ("bold" in path.lower(), "sans" not in path.lower(), path)):
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # a bitmap font, or a broken one
            if (left := lacking(missing, path)) != missing:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                missing = left
        if not missing:
            break
    return families, "".join(sorted(missing))
