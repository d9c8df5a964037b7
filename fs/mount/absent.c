/* Defaults for the services that are not linked in. */
#include "fs/mount/hooks.h"
#include "tiers/device.h"

#include <errno.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define WEAK __attribute__((weak))
WEAK int broker_start(struct fs *fs, struct failure *failure)
{
    return 0;
}
WEAK void broker_stop(struct fs *fs)
{
}
WEAK void broker_retry(struct fs *fs)
{
}
WEAK ssize_t broker_getxattr(struct fs *fs, const struct xattr_call *call, char *value)
{
    return -EOPNOTSUPP;
}
WEAK int broker_setxattr(struct fs *fs, const struct xattr_call *call, const char *value,
                         size_t size)
{
    return -EOPNOTSUPP;
}
WEAK void broker_report(struct fs *fs, json_t *pins, uint64_t *waiters)
{
}
WEAK bool broker_has_views(struct fs *fs)
{
    return 0;
}
WEAK int lore_start(struct fs *fs, struct failure *failure)
{
    return 0;
}
WEAK void lore_stop(struct fs *fs)
{
}
WEAK void lore_note_access(struct fs *fs, struct node *node, const struct caller *caller,
                           enum lore_access access, int flags, struct wait *wait)
{
}
WEAK ssize_t lore_getxattr(struct fs *fs, const struct xattr_call *call, char *value)
{
    return -EOPNOTSUPP;
}
WEAK int lore_setxattr(struct fs *fs, const struct xattr_call *call, const char *value, size_t size)
{
    return -EOPNOTSUPP;
}
WEAK json_t *lore_report(struct fs *fs)
{
    return json_object();
}
WEAK int device_tier_open(struct tiers *tiers)
{
    return -EOPNOTSUPP;
}
WEAK void device_tier_close(struct tiers *tiers)
{
}
WEAK void device_tier_usage(struct tiers *tiers, struct tier_usage *usage)
{
}
WEAK int device_tier_recount(struct tiers *tiers, struct failure *failure)
{
    return -EOPNOTSUPP;
}
WEAK int device_write_back(struct buffer *buffer, uint32_t index, struct wait *wait)
{
    return -EOPNOTSUPP;
}
WEAK int device_evict(struct buffer *buffer, uint32_t first, uint32_t end, struct wait *wait)
{
    return -EOPNOTSUPP;
}
WEAK bool device_conflicts(const struct buffer *buffer, uint32_t first, uint32_t end, bool writable)
{
    return 0;
}
WEAK void device_unregister_host(struct buffer *buffer, uint32_t first, uint32_t end)
{
}
WEAK void device_forget(struct buffer *buffer)
{
}
WEAK bool device_holds(const struct buffer *buffer, uint32_t index)
{
    return 0;
}
WEAK uint64_t device_bytes(const struct buffer *buffer)
{
    return 0;
}
WEAK int device_move(struct buffer *buffer, struct wait *wait)
{
    return -EOPNOTSUPP;
}
WEAK int device_view_reserve(struct view *view)
{
    return -EOPNOTSUPP;
}
WEAK int device_view_fill(struct view *view, struct wait *wait)
{
    return -EOPNOTSUPP;
}
WEAK int device_view_export(struct view *view, struct view_export *export)
{
    return -EOPNOTSUPP;
}
WEAK void device_view_release(struct view *view)
{
}
WEAK uint64_t device_pin_budget(struct tiers *tiers)
{
    return 0;
}
WEAK int device_charge(struct tiers *tiers, uint64_t bytes, struct wait *wait)
{
    return -EOPNOTSUPP;
}
WEAK void device_uncharge(struct tiers *tiers, uint64_t bytes)
{
}
