"""Chat templates: running one, finding what it supports, and making up for the rest."""
