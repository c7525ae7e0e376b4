//! The guest's firmware.
