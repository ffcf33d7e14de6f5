# Wraps the tree that ./build has staged. The scriptlets are spelled out because systemd's macros
# would be those of the machine that builds.

%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global units rdma-health.service rdma-health-reader.socket rdma-health-reader.service rdma-health-retest.timer
%global drop_ins /usr/lib/systemd/system/rdma-health.service.d

Name: rdma-health
Version: %{crate_version}
Release: %{revision}
Summary: %{crate_summary}
License: %{crate_licence}
Requires(post): systemd
Requires(preun): systemd
Requires(postun): systemd
Recommends: libibverbs
Recommends: curl

%description
A daemon for the nodes of an HPC or AI cluster. It says whether a job that
Slurm, Grid Engine or ssh starts will get its RDMA queues and memory, and if
not, which setting is to blame. With scheduler hooks, Prometheus rules and
Grafana dashboards.

%install
cp -a %{staged}/. %{buildroot}

%post
systemd-sysusers rdma-health.conf || :
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi
if [ "$1" -eq 1 ]; then
    systemctl --no-reload --quiet preset rdma-health.service || :
fi

%triggerin -- systemd < 240
# This or the next runs whenever systemd or this package is installed or upgraded.
mkdir -p %{drop_ins}
ln -sf /usr/share/rdma-health/systemd-239.conf %{drop_ins}/
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%triggerin -- systemd >= 240
if [ -L %{drop_ins}/systemd-239.conf ]; then
    rm %{drop_ins}/systemd-239.conf
    if [ -d /run/systemd/system ]; then
        systemctl daemon-reload || :
    fi
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload --quiet disable rdma-health.service rdma-health-reader.socket \
        rdma-health-retest.timer || :
    if [ -d /run/systemd/system ]; then
        systemctl stop %{units} || :
    fi
fi

%postun
if [ "$1" -eq 0 ]; then
    rm -rf /run/rdma-health /var/lib/rdma-health %{drop_ins}
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" -ge 1 ]; then
        systemctl try-restart rdma-health-reader.service rdma-health.service || :
    fi
fi

%files
%dir /etc/rdma-health
%config(noreplace) /etc/rdma-health/*
/usr/bin/rdma-health
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/libexec/rdma-health
/usr/share/rdma-health
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%dir /usr/share/doc/rdma-health
%doc /usr/share/doc/rdma-health/*.*
%license /usr/share/doc/rdma-health/copyright
