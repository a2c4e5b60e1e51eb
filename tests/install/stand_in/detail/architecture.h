#pragma once

// Whether nvcc was asked for this compute capability (90 for sm_90).
bool built_for(long capability);
