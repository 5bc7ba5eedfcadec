/* Lets DAT 1.2 source compile unchanged as a DAT 2.0 program. Link it with libdat2, not with
 * libdat.so.1, which is for binaries that were compiled with the real 1.2 headers. */
#ifndef DAPPLE_DAT1_UDAT_H
#define DAPPLE_DAT1_UDAT_H

#include <dat2/udat.h>

/* Renames every identifier of this name in the program, not only the RMR triplet's member. */
#define target_address virtual_address

#define dat_lmr_create(ia, type, region, length, pz, privileges, ...) \
  dat_lmr_create(ia, type, region, length, pz, privileges, DAT_VA_TYPE_VA, __VA_ARGS__)

#define dat_cr_reject(cr) dat_cr_reject(cr, 0, NULL)

#endif
