"""Other libraries' norm classes on our kernels, so that migrating is a change of import.

Import from `fusednorm.compat.apex`, `.flash_attn`, `.liger`, `.mamba`, `.sana` or `.unicore`.
Arguments and `state_dict` keys are those libraries' own, and none of them needs to be installed.

Each adapter only translates its library's arguments, defaults and output dtype into a call of our
public functions. The files with an underscore hold parts of the larger adapters. Pickles store the
paths of the public classes, so those may not move.

Every module here can be compiled by TorchScript. That is why some `forward` methods have a branch
on `torch.jit.is_scripting()`, whose other side TorchScript does not read.
"""
