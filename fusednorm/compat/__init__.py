"""Other libraries' norm classes on our kernels, so that migrating is a change of import.

Import from `fusednorm.compat.apex`, `.flash_attn`, `.liger`, `.mamba`, `.sana` or `.unicore`.
Arguments and `state_dict` keys are those libraries' own, and none of them needs to be installed.
"""
