"""The `hf-mixradix` script.

It lives outside the package, since importing any part of that would first register the models with Transformers, and
so load torch. Help and usage errors should not wait for that; each command imports the models when it needs them.
"""

import os

DEFER_REGISTRATION = "HF_MIXRADIX_DEFER_REGISTRATION"


def main() -> None:
    os.environ[DEFER_REGISTRATION] = "1"
    try:
        from hf_mixradix.cli.main import run
    finally:
        del os.environ[DEFER_REGISTRATION]  # A child process must get the usual import.
    run()


if __name__ == "__main__":
    main()
