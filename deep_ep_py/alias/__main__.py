"""Makes `import deep_ep` find deep_ep_py in this Python environment, or undoes that."""

import argparse
import importlib.util
import sys

from deep_ep_py import alias


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deep_ep_py.alias", description=__doc__)
    parser.add_argument("action", choices=["install", "uninstall", "status"])
    action = parser.parse_args().action
    try:
        if action == "install":
            print(f"Wrote {alias.install()}")
        elif action == "uninstall":
            alias.uninstall()
        else:
            spec = alias.find_other() or importlib.util.find_spec("deep_ep")
            print(f"deep_ep is {spec.origin}" if spec and spec.origin else "deep_ep cannot be imported")
    except (ImportError, OSError) as error:
        sys.exit(f"Cannot {action}: {error}")


if __name__ == "__main__":
    main()
