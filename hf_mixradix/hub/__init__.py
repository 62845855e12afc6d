"""Files on disk and on the Hub: finding them, model cards, uploads and adapters."""
