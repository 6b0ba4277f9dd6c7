"""Sphinx's settings. `make docs` builds the site, by way of tools/manual.py."""

import re
from typing import Any

import jax_rnn

project, release = "jax_rnn", jax_rnn.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = html_css_files = ["manual.css"]
html_show_copyright = html_copy_source = False

myst_heading_anchors = 4
nb_execution_mode = "off"  # The notebooks are stored with their outputs.

default_role = "code"
add_module_names = autosummary_generate = False
python_use_unqualified_type_names = napoleon_use_ivar = True
python_maximum_signature_line_length = 88
autodoc_inherit_docstrings = True
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_attr_annotations = False  # They would show the private modules that define the types.


def _without_linens_own(*arguments: Any) -> tuple[str | None, str | None]:
    """Linen adds `parent` and `name` to every module."""
    *_, signature, annotation = arguments
    return signature and re.sub(r"(, )?parent=<.*?>, name=None", "", signature), annotation


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _without_linens_own)
