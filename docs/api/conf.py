"""Sphinx configuration of the API reference. `make docs` builds it."""

import cvxcases

project = "cvxcases"
release = cvxcases.__version__
extensions = ["sphinx.ext.autodoc", "numpydoc"]
default_role = "literal"
autodoc_default_options = {
    "members": True,
    "exclude-members": "get_metadata_routing, set_fit_request, set_score_request",
}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the Parameters sections give the types
numpydoc_show_class_members = False
