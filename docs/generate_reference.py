"""Generates docs/reference.md from the docstrings. Run it with `make reference`.

Griffe parses the source without importing it, so the page does not depend on the installed JAX.
"""

from pathlib import Path

import griffe
import jinja2

DOCS_DIRECTORY = Path(__file__).parent
REFERENCE_PATH = DOCS_DIRECTORY / "reference.md"
SUBMODULE_NAMES = ["rules", "diagnostics", "data", "models", "rl", "baselines"]
EXPERIMENTS_PATHS = [
    "experiments.builders.datasets.RegressionData",
    "experiments.recipes.configure",
    "experiments.runs.Run",
]
# Types that the signatures name, and that are not exported.
TYPE_PATHS = [
    "metacurv_jax.core.types.AnyBatch",
    "metacurv_jax.core.backends.Backend",
    "metacurv_jax.adaptation.shot.Distance",
    "metacurv_jax.rl.policies.Distribution",
    "metacurv_jax.algorithms.episode.Episode",
    "metacurv_jax.algorithms.episode.EpisodeResult",
    "metacurv_jax.core.losses.Loss",
    "metacurv_jax.adaptation.masks.Mask",
    "metacurv_jax.core.types.Metrics",
    "metacurv_jax.models.layers.Norm",
    "metacurv_jax.networks.base.Normalization",
    "metacurv_jax.core.backends.Precision",
    "experiments.inference.predictor.Predictor",
    "metacurv_jax.core.types.Sampler",
    "experiments.inference.input_readers.Source",
]
_VARIADIC_PREFIXES = {"variadic positional": "*", "variadic keyword": "**"}

Sections = dict[str, dict[str, griffe.Object]]


def load_sections() -> Sections:
    """Returns the documented objects by section title, and then by displayed name."""
    loader = griffe.GriffeLoader(search_paths=[DOCS_DIRECTORY.parent], docstring_parser="google")
    library = loader.load("metacurv_jax")
    loader.load("experiments")
    objects = loader.modules_collection
    sections = {
        module.path: {
            member.path: member
            for member in sorted(module.members.values(), key=lambda member: member.name.lower())
            if member.is_public and not member.is_module
        }
        for module in (library, *(library[name] for name in SUBMODULE_NAMES))
    }
    sections["experiments"] = {path: objects[path] for path in EXPERIMENTS_PATHS}
    sections["Types in signatures"] = {objects[path].name: objects[path] for path in TYPE_PATHS}
    return sections


def list_methods(definition: griffe.Object) -> list[griffe.Object]:
    """Returns the public methods and properties of a class, including the inherited ones."""
    return [
        member
        for name, member in sorted(definition.all_members.items())
        if (member.is_function or "property" in member.labels)
        and (name == "__call__" or not name.startswith("_"))
    ]


def format_parameters(definition: griffe.Class | griffe.Function) -> list[str]:
    """Returns the text of each parameter of a function or a constructor, without `self`."""
    parameters = list(definition.parameters)
    if definition.is_class and not parameters:
        # Griffe derives the constructor of a dataclass, but not of a named tuple or a Flax class.
        parameters = [
            griffe.Parameter(name, annotation=field.annotation, default=_get_default(field))
            for name, field in definition.attributes.items()
            if field.annotation and "property" not in field.labels
        ]
    texts = []
    for parameter in parameters:
        if parameter.kind == "keyword-only" and not any(text.startswith("*") for text in texts):
            texts.append("*")
        prefix = _VARIADIC_PREFIXES.get(parameter.kind, "")
        default = "" if prefix or parameter.default is None else f" = {parameter.default}"
        if parameter.name not in ("self", "cls"):
            texts.append(f"{prefix}{parameter.name}: {parameter.annotation}{default}")
    return texts


def _get_default(field: griffe.Attribute) -> griffe.Expr | str | None:
    """Returns the default of `field`, which may be an argument of `struct.field`, or None."""
    if getattr(field.value, "canonical_path", None) != "flax.struct.field":
        return field.value
    return {argument.name: argument.value for argument in field.value.arguments}.get("default")


def render_reference(sections: Sections) -> str:
    """Returns the Markdown page for the result of `load_sections`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DOCS_DIRECTORY),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("reference.md.jinja").render(
        sections=sections, list_methods=list_methods, format_parameters=format_parameters
    )


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(load_sections()), "utf-8", newline="\n")
