// Compiles the operation's files together, because parsing torch's headers is most of their time.
#include "binding/autograd.cpp"
#include "binding/binder.cpp"
#include "binding/checks.cpp"
#include "binding/copy.cpp"
#include "binding/elementwise.cpp"
#include "binding/groups.cpp"
#include "binding/ops.cpp"
#include "binding/relays.cpp"
