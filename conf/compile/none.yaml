# No compiled arm.
name: none
