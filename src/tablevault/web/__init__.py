"""The review page: it parses requests, calls the public API and presents what comes back."""
