#include "base/format.h"

#ifdef DAPPLE_FORMAT_ENGINE
template DAPPLE_FORMAT_ENGINE;
#endif
