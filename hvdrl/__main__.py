"""`python -m hvdrl`."""

from hvdrl.cli import main

if __name__ == "__main__":
    main()
