"""Distribution: from the tiles of a workgroup to the vectors of a lane."""
