"""Problems drawn on the device, from generators seeded by (seed, stream, round, rank) and never globally."""
