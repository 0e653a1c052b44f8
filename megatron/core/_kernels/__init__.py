"""One module per operation. Modules with a leading underscore are back ends and what they share."""
