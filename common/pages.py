"""Self-contained HTML pages. Every value is escaped, so that users' text stays text."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render_page(package: str, template: str, **values: object) -> str:
    """Fill a template from `package`'s templates folder. It may extend `page.html.jinja`."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("fedslide.common")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template(template).render(values)
