"""`python -m tablevault`."""

from tablevault.cli.main import main

if __name__ == "__main__":
    main()
