"""`python -m deep_ep_py` is the `deep-ep` command."""

from deep_ep_py.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
