//! The examples at the end of each command's `--help`.

use clap::Command;

/// Each is shown under the command that it runs, and under the commands above that one.
const EXAMPLES: &str = "
phdfs demo
phdfs demo --files 200000
phdfs dev --dir ./cluster
phdfs dev --dir ./cluster --namenodes 3 --datanodes 5
phdfs init --dir prod --namenodes a,b,c --datanodes a,b,c,d --disks /mnt/1/phdfs,/mnt/2/phdfs
phdfs init --dir prod --namenodes '[fd00::1]:7700' --datanodes outer.example:17701=10.0.0.2:7701
phdfs init --dir prod --add-datanode e
phdfs namenode --config prod/namenode-1/config.toml
phdfs datanode --config prod/datanode-1/config.toml --log-format json
phdfs put ./imagenet /imagenet --pile-by mixed
phdfs put ./coco /coco --field 'image=images/{}.jpg' --field 'label?=labels/{}.txt'
phdfs get /imagenet/val ./val
phdfs get /imagenet@v1 ./imagenet --overwrite
phdfs get '/coco/labels/00*.txt' ./labels
phdfs get /imagenet s3://backups/imagenet
phdfs sync ./imagenet /imagenet --delete
phdfs sync /imagenet@v1 ./imagenet --dry-run
phdfs sync s3://corpus/imagenet /imagenet
phdfs import s3://corpus/shards /laion/train
phdfs import train-*.tar.zst /laion/train --exclude '*.json'
phdfs import - /scans < scans.tar
phdfs import --rows train-*.jsonl.gz /reviews/train
phdfs export /coco coco.tar
phdfs export /coco@v1 - | zstd > coco.tar.zst
phdfs ls /
phdfs ls -R -h /imagenet/val
phdfs find /coco --name '*.jpg' --size +1M
phdfs cat /coco/labels/0001.txt
phdfs stat /coco/images/0001.jpg --json
phdfs du -h /
phdfs du -s /imagenet/train
phdfs mkdir -p /scans/2024/june
phdfs mv /scans/incoming/a.dcm /scans/2024
phdfs mv /scans /ct-scans
phdfs rm /scans/2024/a.dcm
phdfs rm -r /scans
phdfs rm --purge '/scans/2024/*.tmp'
phdfs cp -r /coco/labels /coco/labels-old
phdfs cp -r /imagenet@v1 /imagenet-100 --keys keys.txt
phdfs log /imagenet -n 10
phdfs diff /imagenet@v1 /imagenet
phdfs diff /imagenet/val ./val
phdfs restore /imagenet@v1
phdfs restore /imagenet/val --version 41
phdfs undelete /scans
phdfs setundo 7days /imagenet
phdfs accept /imagenet
phdfs fields /coco --clear
phdfs setrep -w 2 /imagenet
phdfs encode -w /imagenet 4+2
phdfs access show /imagenet
phdfs access allow /imagenet bob --write
phdfs access allow /imagenet '*'
phdfs access disallow /imagenet bob
phdfs access owner /imagenet alice
phdfs access quota /imagenet --bytes 2TiB --files none
phdfs snapshot create /imagenet v1
phdfs snapshot list /imagenet
phdfs snapshot delete /imagenet v1
phdfs epoch /imagenet@v1 --seed 7 --epoch 2 --rank 0 --world-size 8
phdfs epoch /imagenet --shuffle piles --list
phdfs epoch file:///project/imagenet.packed
phdfs dataset create /imagenet --source s3://corpus/imagenet --accelerator nvme --capacity 200GiB
phdfs dataset info /imagenet
phdfs repile /imagenet --pile-by mixed
phdfs repile /scans --trace node1.trace node2.trace --dry-run
phdfs compact /scans --dry-run
phdfs compact /scans --drop-idle-pins
phdfs stage /imagenet/train $SLURM_TMPDIR/train
phdfs stage /imagenet/train $SLURM_TMPDIR/share --node 0 --nodes 8 --ranks-per-node 4
phdfs pack ./imagenet /project/imagenet.packed
phdfs pack shard-*.tar /project/laion.packed --field 'image={}.jpg' --field 'text={}.txt'
phdfs mount /imagenet /mnt/imagenet
phdfs mount /imagenet@v1/train ./train
phdfs mount file:///scratch/imagenet ./imagenet
phdfs mount --slot pets
phdfs gateway
phdfs gateway --s3-listen 127.0.0.1:9000
phdfs gateway --listen 0.0.0.0:9871 --tls-certificate gateway.pem --tls-key gateway.key
phdfs accelerator create nvme --capacity 2TiB --datanodes datanode-1,datanode-2
phdfs accelerator list
phdfs accelerator show nvme
phdfs accelerator resize nvme --capacity 3TiB
phdfs accelerator delete nvme
phdfs slot create pets /pets --accelerator nvme --capacity 50GiB --mount /mnt/pets
phdfs slot list
phdfs slot show pets
phdfs slot reload pets --wait
phdfs slot stop pets
phdfs slot delete pets
phdfs fsck
phdfs fsck /imagenet --verify
phdfs status
phdfs status --json
phdfs admin user add alice --dir users/alice
phdfs admin user list
phdfs admin user key alice
phdfs admin user revoke alice
phdfs admin certificate issue admin admin --dir new-tls
phdfs admin certificate revoke datanode-2/tls/certificate.pem
phdfs admin certificate revoked
phdfs admin renew datanode-1/tls/certificate.pem
phdfs admin decommission datanode-4
phdfs admin decommission datanode-4 --cancel
phdfs admin rebalance --tolerance 5
phdfs admin namenode add 4 nn4:7700
phdfs admin namenode remove 1
phdfs admin backup namespace.bak --keep 7days
phdfs admin restore namespace.bak --namenode-config namenode-1/config.toml
phdfs admin recover
phdfs doctor
phdfs doctor --rate-time 0s --json
phdfs block inspect data/blocks/3f/3f09c2e1a7b4d586.blk
phdfs block extract data/blocks ./rescued --dataset /scans
phdfs completions bash >> ~/.bash_completion
phdfs completions zsh > _phdfs
phdfs completions fish | source
";

/// Gives examples to each command under `command`, which is run by typing `path`.
pub fn add(command: Command, path: &str) -> Command {
    command.mut_subcommands(|command| {
        let path = format!("{path} {}", command.get_name());
        let runs_it = |line: &&str| format!("{line} ").starts_with(&format!("{path} "));
        let lines: Vec<_> = EXAMPLES.lines().filter(runs_it).collect();
        let command = add(command, &path);
        command.after_help(format!("Examples:\n  {}", lines.join("\n  ")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ClientOnly, grammar};

    /// The binary's tests parse them, since it has the servers' options.
    #[test]
    fn every_example_is_shown() {
        let all = grammar::<ClientOnly>();
        let helps = all.get_subcommands().filter_map(Command::get_after_help);
        let shown: String = helps.map(|help| format!("{help}\n")).collect();
        for line in EXAMPLES.trim().lines() {
            assert!(shown.contains(&format!("  {line}\n")), "no command shows {line}");
        }
    }
}
