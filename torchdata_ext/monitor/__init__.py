"""Where memory and time go: tables, plots and diagnosis."""
