//! Arithmetic for embedding tables and click models.
