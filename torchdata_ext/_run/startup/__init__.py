"""The folder that ``torchdata-ext run`` puts on ``PYTHONPATH``. Any module added here would hide a user's."""
