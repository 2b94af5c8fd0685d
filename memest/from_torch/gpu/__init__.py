"""The pretend GPU: its device, dispatch, operators, values and recorder. It knows no library but torch."""
