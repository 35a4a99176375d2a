"""Sphinx settings. The build needs no network."""

import os

import skgprn

project = "skgprn"
release = skgprn.__version__
copyright = "the skgprn developers"

extensions = [
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.doctest",
    "sphinx_gallery.gen_gallery",
]
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates"]
default_role = "literal"

html_theme = "pydata_sphinx_theme"
html_theme_options = {"navigation_with_keys": False}

autodoc_typehints = "none"
autodoc_default_options = {
    # scikit-learn's text for these links to pages of its own manual.
    "exclude-members": "get_metadata_routing, set_fit_request, set_inverse_transform_request, "
    "set_output, set_partial_fit_request, set_predict_request, set_score_request, "
    "set_transform_request"
}
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "ignore_pattern": r"quickstart\.py",
    # Without a data folder, the examples that download are shown but not run.
    "filename_pattern": "plot_" if os.environ.get("SKGPRN_DATA") else "plot_(?!jura|mortality)",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "capture_repr": (),
}
