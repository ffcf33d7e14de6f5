/* What happens to a rank between two steps of its job, as JOB_MIDWAY says: `leak` takes memory until
 * the kernel kills the rank, `crash` writes through a null pointer, and any other value is a command
 * for the shell, for which the rank waits.
 */
#include <stdlib.h>
#include <string.h>

static void midway(void)
{
	enum { LEAK_BYTES = 1 << 20 };
	static char *volatile block;
	const char *event = getenv("JOB_MIDWAY");

	if (!event)
		return;
	while (!strcmp(event, "leak") && (block = malloc(LEAK_BYTES)))
		memset(block, 1, LEAK_BYTES);
	if (!strcmp(event, "crash"))
		*block = 1;
	if (system(event))
		exit(64);
	unsetenv("JOB_MIDWAY");
}
