// Compiles the files that see Python together, because parsing its headers is most of their time.

// Without NDEBUG, RecordFunction's header asserts on a flag that torch's release builds never set.
// A JIT build does not define it.
#ifndef NDEBUG
#define NDEBUG
#endif

#include "binding/module.cpp"
#include "binding/packer.cpp"
#include "binding/replay.cpp"
#include "binding/shortcuts.cpp"
