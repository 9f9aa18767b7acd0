"""plotly.js, as a page holds it."""

import re

# The bundle ends by loading and registering each of its fifty kinds of chart: `register([a(), b(), ...])`.
_REGISTRATION = re.compile(r"\.register\(\[((?:[\w$]+\(\),){20,}[\w$]+\(\))\]\)")
# Most of its start goes to the 3D and map kinds, which come after those that we draw. Scatter is built in.
_UNTIL_OURS = """.register((loaders => {
  const loaded = [], missing = new Set(["bar", "treemap"]);
  for (const load of loaders) if (missing.size) loaded.push(load()), missing.delete(loaded.at(-1).name);
  return loaded;
})([LOADERS]))"""


def plotly_script() -> str:
    """Return plotly for a script element. A bundle that ends in some other way loads all of itself."""
    from plotly.offline import get_plotlyjs

    script: str = get_plotlyjs().replace("</script", "<\\/script")
    return _REGISTRATION.sub(lambda call: _UNTIL_OURS.replace("LOADERS", call[1].replace("()", "")), script)
