# A whole copy on each rank, and no communication.
name: none
