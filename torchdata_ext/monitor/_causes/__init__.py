"""The findings of ``diagnose()``, with a file for each kind of symptom."""
