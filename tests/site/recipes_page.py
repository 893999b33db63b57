"""A recipe as docs/recipes.md shows it."""


def as_markdown(recipe):
    blocks = [f"In `{name}`:\n\n```\n{lines}\n```" for name, lines in recipe.files]
    blocks += [f"```sh\n{recipe.commands}\n```"] if recipe.commands else []
    return "\n\n".join([f"## {recipe.title}", recipe.text, *blocks])
